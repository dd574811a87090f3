"""What the public functions share: the code that knows both the Hugging Face side and the PopXL side."""
