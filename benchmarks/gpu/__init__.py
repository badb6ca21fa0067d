"""GPT-2 on one GPU, under rtj at its defaults and under torchrun. On CPUs the model is small, and nothing is kept."""
