"""The straggler detector on synthetic traces and under a real job, and what timing adds to a step."""
