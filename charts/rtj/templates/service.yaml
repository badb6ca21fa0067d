# For sidecars and Prometheus. The replica that holds the Lease labels its own pod as the leader.
apiVersion: v1
kind: Service
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "rtj.selector" . | nindent 4 }}
    rtj.dev/role: leader
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rtj.named" (list . "rtj-webhooks" nil) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "rtj.selector" . | nindent 4 }}
  ports:
    - {name: webhooks, port: 443, targetPort: https}
