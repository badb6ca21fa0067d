# Node signals: the taints, labels, conditions and events of other software, and what rtj takes each to mean.
#
# To add one, add a row here (docs/signals.md explains the fields), and add the row's name to the list of built-in rows
# under `signals` in charts/rtj/values.schema.json, in the same order as here. The first row that applies to a signal counts.
# A source marked "unconfirmed" is second-hand.

# AWS

aws-termination:
  kind: Taint
  keys:
    - aws-node-termination-handler/spot-itn
    - aws-node-termination-handler/scheduled-maintenance
    - aws-node-termination-handler/asg-lifecycle-termination
  meaning: Deadline
  seconds: 120
  source: github.com/aws/aws-node-termination-handler, pkg/node/node.go
aws-rebalance:
  kind: Taint
  keys: [aws-node-termination-handler/rebalance-recommendation]
  meaning: Advice
  source: github.com/aws/aws-node-termination-handler, pkg/node/node.go
aws-metadata-spot:
  kind: Cloud
  keys: [aws/spot]
  meaning: Deadline
  seconds: 120
  source: github.com/aws/aws-node-termination-handler, pkg/ec2metadata
aws-metadata-rebalance:
  kind: Cloud
  keys: [aws/rebalance]
  meaning: Advice
  source: github.com/aws/aws-node-termination-handler, pkg/ec2metadata
eks-routine:  # these keep new pods from starting, and leave running ones alone
  kind: Condition
  keys: [AcceleratedHardwareReady, NetworkingReady, ContainerRuntimeReady]
  value: "False"
  text: ^(DCGMError|IPAMDNotReady|IPAMDNotRunning|PodStuckTerminating)\b
  meaning: Advice
  source: github.com/aws/eks-node-monitoring-agent, pkg/reasons/reasons.yaml
eks-monitoring-agent:
  kind: Condition
  keys: [AcceleratedHardwareReady, KernelReady, NetworkingReady, StorageReady, ContainerRuntimeReady]
  value: "False"
  harmlessXids: [13, 31, 43, 45, 68]  # not 109, which EKS treats as fatal
  meaning: Unhealthy
  source: github.com/aws/eks-node-monitoring-agent, pkg/reasons and monitors/nvidia/dcgm/dcgm_policies.go
hyperpod-taint:
  kind: Taint
  keys: [sagemaker.amazonaws.com/node-health-status]
  meaning: Deadline
  source: github.com/aws/sagemaker-hyperpod-cli, helm_chart/readme.md
hyperpod-health:
  kind: Label
  keys: [sagemaker.amazonaws.com/node-health-status]
  value: Unschedulable.*
  meaning: Unhealthy
  source: github.com/aws/sagemaker-hyperpod-cli, helm_chart/readme.md; UnschedulablePendingReplacement is unconfirmed
hyperpod-faults:  # they only explain the label above
  kind: Label
  keys: [sagemaker.amazonaws.com/fault-types, sagemaker.amazonaws.com/fault-reasons]
  meaning: Advice
  source: github.com/aws/sagemaker-hyperpod-cli, unconfirmed

# Autoscalers

karpenter:
  kind: Taint
  keys: [karpenter.sh/disrupted, karpenter.sh/disruption]
  meaning: Deadline
  seconds: 120
  source: github.com/kubernetes-sigs/karpenter, pkg/apis/v1/taints.go and pkg/apis/v1beta1/taints.go
# Whoever may write events in the default namespace can forge one about a node, so no event moves a job. A real
# interruption also brings a taint or a condition.
karpenter-events:
  kind: Event
  keys: [SpotInterrupted, SpotRebalanceRecommendation]
  meaning: Advice
  source: github.com/aws/karpenter-provider-aws, pkg/controllers/interruption
autoscaler:
  kind: Taint
  keys: [ToBeDeletedByClusterAutoscaler]
  meaning: Deadline
  seconds: 600
  source: github.com/kubernetes/autoscaler, cluster-autoscaler/utils/taints and cluster-autoscaler/FAQ.md
autoscaler-candidate:
  kind: Taint
  keys: [DeletionCandidateOfClusterAutoscaler]
  meaning: Ignore
  source: github.com/kubernetes/autoscaler, cluster-autoscaler/utils/taints

# Google Cloud. A Spot node's preemption shows as the row kubelet-shutdown, below.

gke-termination:
  kind: Taint
  keys: [cloud.google.com/impending-node-termination]
  meaning: Deadline
  seconds: 120
  source: github.com/google/skills, skills/cloud/gke-ai-troubleshooting-handle-disruption-gpu-tpu
gke-maintenance:
  kind: Label
  keys: [cloud.google.com/active-node-maintenance]
  value: ONGOING
  meaning: Deadline
  seconds: 120
  source: github.com/google/skills, skills/cloud/gke-ai-troubleshooting-handle-disruption-gpu-tpu
gke-maintenance-scheduled:  # it may be days away
  kind: Label
  keys: [cloud.google.com/scheduled-maintenance-time]
  meaning: Advice
  source: github.com/google/skills, skills/cloud/gke-ai-troubleshooting-handle-disruption-gpu-tpu
gke-xid:
  kind: Condition
  keys: [XidCriticalError]
  harmlessXids: [13, 31, 43, 45, 63, 68, 109]  # GKE starts no repair for 63
  meaning: Unhealthy
  source: github.com/GoogleCloudPlatform/container-engine-accelerators, pkg/gpu/nvidia/health_check
gcp-metadata-preempted:
  kind: Cloud
  keys: [gcp/preempted]
  meaning: Deadline
  seconds: 30
  source: github.com/GoogleCloudPlatform/k8s-node-termination-handler, termination
gcp-metadata-terminate:
  kind: Cloud
  keys: [gcp/maintenance-event]
  value: TERMINATE_ON_HOST_MAINTENANCE
  meaning: Deadline
  seconds: 3600
  source: github.com/GoogleCloudPlatform/k8s-node-termination-handler, termination
gcp-metadata-migrate:  # a live migration: the machine survives
  kind: Cloud
  keys: [gcp/maintenance-event]
  value: MIGRATE_ON_HOST_MAINTENANCE
  meaning: Pause
  seconds: 60
  source: github.com/GoogleCloudPlatform/python-docs-samples, compute/metadata

# Azure

aks-drain:
  kind: Taint
  keys: [remediator.kubernetes.azure.com/unschedulable]
  meaning: Deadline
  seconds: 30
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-auto-drain.md
aks-preempt:
  kind: Condition
  keys: [VMEventScheduled]
  text: (?i)preempt
  meaning: Deadline
  seconds: 30
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-auto-drain.md
aks-maintenance:
  kind: Condition
  keys: [VMEventScheduled]
  text: (?i)terminate|redeploy|reboot
  meaning: Deadline
  seconds: 300
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-auto-drain.md
aks-freeze:  # a pause of seconds
  kind: Condition
  keys: [VMEventScheduled]
  text: (?i)freeze
  meaning: Pause
  seconds: 60
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-auto-drain.md
aks-other-event:
  kind: Condition
  keys: [VMEventScheduled]
  meaning: Advice
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-problem-detector.md
aks-events:
  kind: Event
  keys: [PreemptScheduled, TerminateScheduled, RedeployScheduled, RebootScheduled]
  meaning: Advice
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-problem-detector.md
aks-freeze-event:
  kind: Event
  keys: [FreezeScheduled]
  meaning: Ignore
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-problem-detector.md
aks-gpu-health:
  kind: Condition
  keys: [GPUMissing, XIDErrors, NVLinkStatusInactive, IBLinkFlapping]
  harmlessXids: [13, 31, 43, 45, 68, 109]  # the list of NVIDIA's device plugin
  meaning: Unhealthy
  source: github.com/MicrosoftDocs/azure-aks-docs, articles/aks/node-problem-detector.md
azure-metadata-preempt:
  kind: Cloud
  keys: [azure/scheduled-event]
  value: Preempt
  meaning: Deadline
  seconds: 30
  source: github.com/MicrosoftDocs/azure-compute-docs, articles/virtual-machines/linux/scheduled-events.md
azure-metadata-maintenance:
  kind: Cloud
  keys: [azure/scheduled-event]
  value: Terminate|Redeploy|Reboot
  meaning: Deadline
  seconds: 300
  source: github.com/MicrosoftDocs/azure-compute-docs, articles/virtual-machines/linux/scheduled-events.md
azure-metadata-freeze:
  kind: Cloud
  keys: [azure/scheduled-event]
  value: Freeze
  meaning: Pause
  seconds: 60
  source: github.com/MicrosoftDocs/azure-compute-docs, articles/virtual-machines/linux/scheduled-events.md

# Kubernetes and Kueue

cordon:
  kind: Taint
  keys: [node.kubernetes.io/unschedulable]
  meaning: Advice
  source: kubectl cordon and drain, which set spec.unschedulable
kubelet-shutdown:
  kind: Condition
  keys: [Ready]
  value: "False"
  text: node is shutting down
  meaning: Deadline
  source: github.com/kubernetes/kubernetes, pkg/kubelet/nodeshutdown
kubelet-shutdown-pod:
  kind: PodReason
  keys: [Terminated, NodeShutdown, Shutdown]
  meaning: Deadline
  seconds: 0
  source: github.com/kubernetes/kubernetes, pkg/kubelet/nodeshutdown
not-ready:
  kind: Condition
  keys: [Ready]
  value: False|Unknown
  meaning: Down
  source: github.com/kubernetes/kubernetes, pkg/controller/nodelifecycle
unreachable:
  kind: Taint
  keys: [node.kubernetes.io/unreachable, node.kubernetes.io/not-ready, node.kubernetes.io/out-of-service]
  meaning: Down
  source: github.com/kubernetes/kubernetes, pkg/controller/nodelifecycle and pkg/controller/podgc
disruption-target:
  kind: PodCondition
  keys: [DisruptionTarget]
  meaning: Deadline
  seconds: 30
  source: github.com/kubernetes/enhancements, KEP-3329
kueue:
  kind: PodCondition
  keys: [TerminationTarget]
  meaning: Deadline
  seconds: 30
  source: github.com/kubernetes-sigs/kueue, pkg/controller/jobs/pod

# Health agents

device-plugin-restart:  # the kubelet shows no device until the plugin is back, and running pods keep theirs
  kind: Allocatable
  keys: &gpus [nvidia.com/gpu, amd.com/gpu, aws.amazon.com/neuron, aws.amazon.com/neuroncore]
  value: 0 of .*
  meaning: Advice
  source: github.com/kubernetes/kubernetes, pkg/kubelet/cm/devicemanager/manager.go
allocatable-gpus:
  kind: Allocatable
  keys: *gpus
  meaning: Unhealthy
  source: github.com/NVIDIA/k8s-device-plugin, internal/rm/health.go; unconfirmed for the other plugins
node-problem-detector:
  kind: Condition
  keys: [KernelDeadlock, ReadonlyFilesystem, CperHardwareErrorFatal]
  meaning: Unhealthy
  source: github.com/kubernetes/node-problem-detector, config
nvsentinel:
  kind: Condition
  keys:
    - GpuMemWatch
    - GpuNvlinkWatch
    - GpuPcieWatch
    - GpuThermalWatch
    - GpuPowerWatch
    - GpuSmWatch
    - GpuDriverWatch
    - GpuInforomWatch
    - SysLogsXIDError
    - SysLogsSXIDError
    - SysLogsGPUFallenOff
  meaning: Unhealthy
  source: github.com/NVIDIA/NVSentinel, docs/INTEGRATIONS.md
