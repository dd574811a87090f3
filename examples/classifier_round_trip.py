"""Make GPT-2 a classifier with the PAD, SEP and CLS tokens, and bring it back to transformers."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gptmap

MODEL = "openai-community/gpt2"

# On an IPU: session = classification(config)
session = gptmap.HostSession(MODEL, layout="gpt2-classification", tp=4, classes=3)

gptmap.load_into(session, MODEL)  # adds the three tokens, and leaves the session's score head alone
gptmap.to_hf(session, "classifier", config=MODEL, dtype="float32")

model = AutoModelForSequenceClassification.from_pretrained("classifier")
tokenizer = AutoTokenizer.from_pretrained("classifier")
# The exported tokenizer builds hypothesis<|sep|>premise<|cls|>, as the application does.
batch = tokenizer(["It is wet.", "No."], ["It rains.", "Yes."], padding=True, return_tensors="pt")
print("Logits of shape", tuple(model(**batch).logits.shape))
