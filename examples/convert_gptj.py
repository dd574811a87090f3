"""Convert GPT-J once, to 4 bits, so that the inference host never loads it through transformers."""

import gptmap

MODEL = "EleutherAI/gpt-j-6b"

conversion = gptmap.to_ipu(MODEL, "gptj-4bit", tp=4, quantize_group=64, resume=True)
result = gptmap.verify(conversion.path, MODEL)
if not result.passed:
    raise SystemExit("\n".join(result.failures))
print(f"Verified. Quantising changes the loss by {result.rounding_loss:+.3f}.")

# On an IPU: session = inference(config)
session = gptmap.HostSession(MODEL, tp=4, quantize_group=64)

# A TaskSession needs the folder as a str.
session.load_checkpoint(str(conversion.path), report_missing="error")
