apiVersion: v1
kind: Secret
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
type: kubernetes.io/tls
data: {{ include "rtj.tls" . }}
