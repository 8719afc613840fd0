"""QLoRA: the 4-bit weights of bitsandbytes, dequantised in one launch for each matmul."""
