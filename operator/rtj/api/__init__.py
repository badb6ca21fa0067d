"""The ResilientTrainingJob: its spec, its status, and the names that go with them."""
