{{- define "rtj.selector" -}}
app.kubernetes.io/name: rtj
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "rtj.metadata" -}}
name: rtj
labels:
  {{- include "rtj.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rtj.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "rtj.host" -}}
rtj.{{ .Release.Namespace }}.svc
{{- end }}

{{/*
The Secret's data, as JSON. It is made once per rendering, and an upgrade keeps it: running pods trust its CA.
*/}}
{{- define "rtj.tls" -}}
{{- if not (hasKey . "rtjTls") }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace "rtj").data }}
  {{- if not $data }}
    {{- $host := include "rtj.host" . }}
    {{- $ca := genCA "rtj" 3650 }}
    {{- $cert := genSignedCert $host nil (list $host) 3650 $ca }}
    {{- $data = dict "ca.crt" ($ca.Cert | b64enc) "tls.crt" ($cert.Cert | b64enc) "tls.key" ($cert.Key | b64enc) }}
    {{- $_ := set $data "webhook-token" (randAlphaNum 40 | lower | b64enc) }}
  {{- end }}
  {{- $_ := set . "rtjTls" $data }}
{{- end }}
{{- toJson (get . "rtjTls") }}
{{- end }}
