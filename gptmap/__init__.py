"""Move GPT-2 and GPT-J weights between Hugging Face and tensor-parallel PopXL sessions."""
