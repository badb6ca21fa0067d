"""Pure builders of the objects that the operator creates, and the validation of the job that they are built from."""
