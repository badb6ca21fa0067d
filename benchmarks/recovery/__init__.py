"""What a killed rank, a dead node, a hang and a preemption cost rtj and its peers, side by side on one sandbox."""
