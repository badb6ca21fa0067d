apiVersion: v1
kind: Service
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "rtj.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
