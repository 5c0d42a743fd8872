"""bitsandbytes' optimizers on kbit. Each module serves one patch, or is shared by several."""
