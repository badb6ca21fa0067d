"""GPT-2 on one GPU, under rtj at its defaults and under torchrun. On CPUs it is small, and no result is recorded."""
