# The GPT example on a one-node cluster without GPUs.
resources: [../gpt, claim.yaml]
patches:
  - target: {kind: ResilientTrainingJob}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/image, value: "gpt:1"}
      - {op: remove, path: /spec/template/spec/containers/0/resources}
      - {op: replace, path: /spec/template/spec/volumes/0/persistentVolumeClaim/claimName, value: gpt}
