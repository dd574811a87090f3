"""Move a run from degree 4 to degree 2, with its optimizer state and its step count."""

import gptmap

MODEL = "gptj_micro"


def training_session(tp):
    # On an IPU: return finetuning(config), with config.execution.tensor_parallel = tp
    return gptmap.HostSession(MODEL, tp=tp, optimizer=True)


old = training_session(4)
gptmap.load_into(old, gptmap.init(MODEL, "start", tp=1).path)
old.add_session_state_info({"steps": 1000})  # where training would be
old.save_checkpoint("pod-of-4")

gptmap.reshard("pod-of-4", "pod-of-2", tp=2, config="start")  # a session's save records no config

new = training_session(2)
new.load_checkpoint("pod-of-2", report_missing="error")
print("Resuming at step", new.session_state["steps"])
