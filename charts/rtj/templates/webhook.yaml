{{- $tls := include "rtj.tls" . | fromJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
webhooks:
  - name: jobs.rtj.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Jobs can be applied while the operator is down. A bad template then fails its job later, with the same message.
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      caBundle: {{ get $tls "webhooks-ca.crt" }}
      service:
        name: rtj-webhooks
        namespace: {{ .Release.Namespace }}
        path: /validate/{{ get $tls "webhook-token" | b64dec }}
    rules:
      - apiGroups: [rtj.dev]
        apiVersions: [v1alpha1]
        resources: [resilienttrainingjobs]
        operations: [CREATE, UPDATE]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
webhooks:
  # One webhook's selectors must all match, so the label on a pod and the label on a namespace need one each.
  {{- range $labelled := list "pod" "namespace" }}
  - name: {{ $labelled }}.inject.rtj.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore  # without the operator, pods run as they were written
    timeoutSeconds: 5
    clientConfig:
      caBundle: {{ get $tls "webhooks-ca.crt" }}
      service:
        name: rtj-webhooks
        namespace: {{ $.Release.Namespace }}
        path: /inject/{{ get $tls "webhook-token" | b64dec }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    objectSelector:
      matchExpressions:
        - {key: rtj.dev/job-name, operator: DoesNotExist}
        {{- if eq $labelled "pod" }}
        - {key: rtj.dev/inject, operator: In, values: ["true"]}
        {{- else }}
        - {key: rtj.dev/inject, operator: NotIn, values: ["true", "false"]}
        {{- end }}
    namespaceSelector:
      matchExpressions:
        - {{ include "rtj.served" $ }}
        {{- if eq $labelled "namespace" }}
        - {key: rtj.dev/inject, operator: In, values: ["true"]}
        {{- end }}
  {{- end }}
