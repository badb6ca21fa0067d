"""The fork server: a process that has paid for `import torch` once, and from which every attempt's ranks are forked."""
