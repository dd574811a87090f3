"""Start a pretraining pipeline from GPT-2, and check the session before paying for a run."""

import gptmap

MODEL = "openai-community/gpt2"

# On an IPU: session = pretraining(config)
session = gptmap.HostSession(MODEL, layout="gpt2-pretraining", tp=4)

gptmap.load_into(session, MODEL)
result = gptmap.verify(session, MODEL)
if not result.passed:
    raise SystemExit("\n".join(result.failures))
print(f"Verified. The first loss will be about {result.padded_loss:.2f}.")
session.save_checkpoint("pretraining-start")
