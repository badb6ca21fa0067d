{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # a broken operator must not hold up a drain
  selector:
    matchLabels:
      {{- include "rtj.selector" . | nindent 6 }}
{{- end }}
