# The operator and the sidecars run this one image. Build it from the Dockerfile and push it where your nodes can pull.
image:
  repository: rtj
  tag: ""  # defaults to the chart's appVersion. Give each build a new one: running jobs keep their image
  pullPolicy: IfNotPresent

# Also put on training pods, for the sidecar, so Secrets of these names must be in the jobs' namespaces too.
imagePullSecrets: []

# The operator's replicas. One is the leader, and the others stand by. All answer the webhooks.
replicas: 2

# Serve only these namespaces, which must exist, with no rights in others. An empty list serves all.
namespaces: []

# Let only a job's own pods reach its pods. It takes a network plugin that enforces policies. See docs/security.md.
networkPolicy:
  enabled: false
  jobIngress: []  # more ingress rules for every job, such as one for a metrics port
  operatorPeers: []  # if any are given, only they and rtj's pods may reach the operator. Include the API server

certificates:
  rotation: ""  # each new value, such as today's date, replaces the certificates. No job is restarted

# The longest that a pod under notice of preemption trains on while its replacement warms up. Raise it only if every
# notice in your cluster is well above it: GKE Spot gives 15 s.
handoverSeconds: 8

# The shortest time between writes of a job's step and goodput to its status. Other changes are written at once.
statusIntervalSeconds: 5

# Rows to add to, or change in, the tables of node signals and of ranks' error messages. See docs/signals.md.
signals: {}
errorPatterns: {}

# Have each sidecar ask its cloud's metadata service for notices: aws, gcp or azure. Off if empty.
cloudNotices:
  provider: ""
  endpoint: ""  # defaults to the provider's own

# A node with this many faults within `duration`, or one proven fault, is avoided by the namespace's jobs for `duration`.
quarantine:
  strikes: 3
  duration: 1h
  maxShare: 0.25  # of the nodes that the job could use; 0 turns quarantine off

# A job whose pods can't start says why, and later deletes its idle pods to free their GPUs. See docs/waiting.md.
waiting:
  explainAfterSeconds: 10
  explainAfterSecondsWithAutoscaler: 60
  releaseAfterSeconds: 60
  patientReleaseAfterSeconds: 900  # with an autoscaler, and for a job that has been training
  autoscaler: auto  # or true or false. auto looks for Karpenter and the Cluster Autoscaler

# Merged under the spec of each job as it starts: see docs/defaults.md. For example:
#   runPolicy: {backoffLimit: 10}
#   template: {spec: {containers: [{name: trainer, env: [{name: NCCL_DEBUG, value: WARN}]}]}}
jobDefaults: {}

sidecar:
  # To keep a Guaranteed pod Guaranteed, make the limits equal to the requests. A low CPU limit slows each start.
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}

# For the operator's own pods. Keep them off preemptible nodes.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

# The first two need the Prometheus Operator's CRDs. See docs/monitoring.md.
monitoring:
  serviceMonitor:
    enabled: false
    labels: {}  # those that your Prometheus selects by, such as {release: kube-prometheus-stack}
    interval: ""  # defaults to Prometheus's own
    prometheusAccount: {}  # {namespace, name}, if Prometheus may not yet discover targets in rtj's namespace
  alerts:
    enabled: false
    labels: {}
    disabled: []  # names of alerts to leave out
  dashboard:
    enabled: false
    labels: {}  # in addition to grafana_dashboard: "1"
    annotations: {}
    namespace: ""  # defaults to rtj's
