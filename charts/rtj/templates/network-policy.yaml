{{- /* The operator gives each job a policy of its own. This one is for the operator's pods. */}}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  podSelector:
    matchLabels:
      {{- include "rtj.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8443, protocol: TCP}
      {{- with $policy.operatorPeers }}
      from:
        - podSelector:
            matchExpressions:
              - {key: rtj.dev/job-name, operator: Exists}
          namespaceSelector:
            matchExpressions: [{{ include "rtj.served" $ }}]
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
