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

{{/*
Like rtj.metadata, for an object with its own name or labels. It takes a list: the context, the name, and those labels.
*/}}
{{- define "rtj.named" -}}
{{- $labels := (include "rtj.metadata" (index . 0) | fromYaml).labels -}}
name: {{ index . 1 }}
labels:
  {{- range $key, $value := merge (dict) (index . 2 | default dict) $labels }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{- define "rtj.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "rtj.host" -}}
rtj.{{ .Release.Namespace }}.svc
{{- end }}

{{/*
A selector's expression for the namespaces that rtj serves.
*/}}
{{- define "rtj.served" -}}
{key: kubernetes.io/metadata.name, operator: {{ with .Values.namespaces }}In, values: {{ toJson . }}{{ else }}Exists{{ end }}}
{{- end }}

{{/*
The Secret's data, as JSON. It is made once per rendering. An upgrade keeps it, unless certificates.rotation has changed.
*/}}
{{- define "rtj.tls" -}}
{{- if not (hasKey . "rtjTls") }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace "rtj").data | default dict }}
  {{- $rotation := .Values.certificates.rotation | default "" | toString | b64enc }}
  {{- if and $rotation (ne $rotation (get $data "rotation")) }}
    {{- $data = dict "rotation" $rotation }}
  {{- end }}
  {{- if not (hasKey $data "tls.crt") }}
    {{- include "rtj.certify" (list $data (include "rtj.host" .) "ca" "tls") }}
    {{- $_ := set $data "webhook-token" (randAlphaNum 40 | lower | b64enc) }}
    {{- include "rtj.certify" (list $data (printf "rtj-webhooks.%s.svc" .Release.Namespace) "webhooks-ca" "webhooks") }}
  {{- end }}
  {{- $_ := set . "rtjTls" $data }}
{{- end }}
{{- toJson (get . "rtjTls") }}
{{- end }}

{{/*
Adds a certificate and a CA that signs nothing else. It takes a list: the data, the host, and the key names of the
CA and of the certificate.
*/}}
{{- define "rtj.certify" -}}
{{- $data := index . 0 }}
{{- $host := index . 1 }}
{{- $ca := genCA "rtj" 3650 }}
{{- $cert := genSignedCert $host nil (list $host) 3650 $ca }}
{{- $_ := set $data (printf "%s.crt" (index . 2)) ($ca.Cert | b64enc) }}
{{- $_ := set $data (printf "%s.crt" (index . 3)) ($cert.Cert | b64enc) }}
{{- $_ := set $data (printf "%s.key" (index . 3)) ($cert.Key | b64enc) }}
{{- end }}
