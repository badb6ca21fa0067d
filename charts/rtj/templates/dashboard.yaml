{{- $dashboard := .Values.monitoring.dashboard }}
{{- if $dashboard.enabled }}
{{- $labels := merge (dict) ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rtj.named" (list . "rtj-dashboard" $labels) | nindent 2 }}
  namespace: {{ $dashboard.namespace | default .Release.Namespace | quote }}
  {{- with $dashboard.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  rtj.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
