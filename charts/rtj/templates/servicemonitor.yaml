{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rtj.named" (list . "rtj" $monitor.labels) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "rtj.selector" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      path: /metrics
      {{- with $monitor.interval }}
      interval: {{ . }}
      {{- end }}
      honorLabels: true  # `namespace` is the job's, not the operator's
      authorization:
        credentials: {name: rtj-metrics, key: token}
      tlsConfig:
        serverName: {{ include "rtj.host" . }}
        ca:
          configMap: {name: rtj-metrics, key: ca.crt}
      # Only the leader is scraped. Without pod labels, its series continue after a failover.
      relabelings:
        - {action: replace, targetLabel: instance, replacement: {{ include "rtj.host" . }}}
        - {action: labeldrop, regex: pod}
---
# An account that may do nothing else, so Prometheus need not send the operator its own token.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rtj.named" (list . "rtj-metrics" nil) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "rtj.named" (list . "rtj-metrics" nil) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations:
    kubernetes.io/service-account.name: rtj-metrics
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "rtj.named" (list . "rtj-service-monitor" nil) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rtj-metrics}
subjects:
  - {kind: ServiceAccount, name: rtj-metrics, namespace: {{ .Release.Namespace | quote }}}
---
# The operator's own Secret has the CA too, but beside its key.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rtj.named" (list . "rtj-metrics" nil) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  ca.crt: {{ get (include "rtj.tls" . | fromJson) "ca.crt" | b64dec | quote }}
{{- with $monitor.prometheusAccount }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rtj.named" (list $ "rtj-discovery" nil) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [services, endpoints, pods]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rtj.named" (list $ "rtj-discovery" nil) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rtj-discovery}
subjects:
  - {kind: ServiceAccount, name: {{ .name | quote }}, namespace: {{ .namespace | quote }}}
{{- end }}
{{- end }}
