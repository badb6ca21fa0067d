{{- $alerts := .Values.monitoring.alerts }}
{{- if $alerts.enabled }}
{{- $group := first (.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert ($alerts.disabled | default list)) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rtj.named" (list . "rtj" $alerts.labels) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
