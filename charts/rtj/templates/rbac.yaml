{{- define "rtj.rulesForJobs" }}
  - apiGroups: [rtj.dev]
    resources: [resilienttrainingjobs]
    verbs: [get, list, watch, patch, delete]  # patch is for stragglers.action: Stop, and delete for ttlSecondsAfterFinished
  - apiGroups: [rtj.dev]
    resources: [resilienttrainingjobs/status]
    verbs: [update]
  - apiGroups: [rtj.dev]
    resources: [traininghistories]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]  # patch gives running pods a new CA, or another node rank
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]  # for injected pods that ask for it
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]  # to find the TrainJob of injected pods
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch, create]  # it reads those about nodes, and about pods that can't be set up
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, patch, delete]
  {{- if .Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
  {{- end }}
{{- end }}

{{- /* A Role of the operator's, with its binding. It takes a list: the context, a namespace, a name and rules. */}}
{{- define "rtj.role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rtj.named" (list (index . 0) (index . 2) nil) | nindent 2 }}
  namespace: {{ index . 1 | quote }}
rules:
  {{- index . 3 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rtj.named" (list (index . 0) (index . 2) nil) | nindent 2 }}
  namespace: {{ index . 1 | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: rtj, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{- define "rtj.rulesForElection" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [rtj]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]  # to label the leader
{{- end }}

{{- define "rtj.rulesForNodeEvents" }}
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [get]  # to see whether there is an autoscaler
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]  # to see who may read the metrics
  {{- if not .Values.namespaces }}
  {{- include "rtj.rulesForJobs" . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rtj}
subjects:
  - {kind: ServiceAccount, name: rtj, namespace: {{ .Release.Namespace | quote }}}
{{- include "rtj.role" (list . .Release.Namespace "rtj-election" (include "rtj.rulesForElection" .)) }}
{{- range .Values.namespaces }}
{{- include "rtj.role" (list $ . "rtj" (include "rtj.rulesForJobs" $)) }}
{{- end }}
{{- if .Values.namespaces }}
{{- /* Events about nodes are kept in `default`. */}}
{{- include "rtj.role" (list . "default" "rtj-node-events" (include "rtj.rulesForNodeEvents" .)) }}
{{- end }}
