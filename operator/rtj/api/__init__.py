"""The custom resources, as pydantic models. The CRDs and docs/spec.md are generated from them by `make crd`."""
