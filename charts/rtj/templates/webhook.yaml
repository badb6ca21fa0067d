{{- $tls := include "rtj.tls" . | fromJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
webhooks:
  - name: jobs.rtj.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # An absent operator blocks nobody. A bad template that slips in then fails its job, with the same message.
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      caBundle: {{ get $tls "ca.crt" }}
      service:
        name: rtj
        namespace: {{ .Release.Namespace }}
        path: /validate/{{ get $tls "webhook-token" | b64dec }}
    rules:
      - apiGroups: [rtj.dev]
        apiVersions: [v1alpha1]
        resources: [resilienttrainingjobs]
        operations: [CREATE, UPDATE]
