{{- $sidecar := dict "image" (include "rtj.image" .) "operator_url" (printf "https://%s" (include "rtj.host" .)) }}
{{- $_ := set $sidecar "image_pull_policy" .Values.image.pullPolicy }}
{{- $_ := set $sidecar "image_pull_secrets" .Values.imagePullSecrets }}
{{- $_ := set $sidecar "resources" .Values.sidecar.resources }}
{{- $cloud := .Values.cloudNotices }}
{{- with $cloud.provider }}
{{- $endpoint := eq . "gcp" | ternary "http://metadata.google.internal" "http://169.254.169.254" }}
{{- $_ := set $sidecar "cloud_provider" . }}
{{- $_ := set $sidecar "cloud_endpoint" ($cloud.endpoint | default $endpoint) }}
{{- end }}
{{- /* The keys are the fields of PolicySettings, as rtj.control.config reads them. */}}
{{- $policy := dict "handover_seconds" .Values.handoverSeconds "status_seconds" .Values.statusIntervalSeconds }}
{{- $quarantine := .Values.quarantine }}
{{- $_ := set $policy "quarantine_strikes" $quarantine.strikes }}
{{- $_ := set $policy "quarantine_duration" $quarantine.duration }}
{{- $_ := set $policy "quarantine_share" $quarantine.maxShare }}
{{- $waiting := .Values.waiting }}
{{- $_ := set $policy "explain_seconds" $waiting.explainAfterSeconds }}
{{- $_ := set $policy "explain_seconds_with_autoscaler" $waiting.explainAfterSecondsWithAutoscaler }}
{{- $_ := set $policy "release_seconds" $waiting.releaseAfterSeconds }}
{{- $_ := set $policy "patient_release_seconds" $waiting.patientReleaseAfterSeconds }}
{{- $_ := set $policy "autoscaler" $waiting.autoscaler }}
{{- $_ := set $policy "sidecar_resources" .Values.sidecar.resources }}
{{- $_ := set $policy "signals" .Values.signals }}
{{- $_ := set $policy "error_patterns" .Values.errorPatterns }}
{{- $network := .Values.networkPolicy }}
{{- $ingress := $network.enabled | default false | ternary ($network.jobIngress | default list | toJson) "null" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rtj.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}  # old replicas serve until new ones are ready
  selector:
    matchLabels:
      {{- include "rtj.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rtj.selector" . | nindent 8 }}
        rtj.dev/inject: "false"
        rtj.dev/role: standby
      annotations:
        rtj.dev/tls-checksum: {{ include "rtj.tls" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: rtj
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "rtj.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, rtj.control]
          env:
            # The replica's name in the Lease. kopf reads it too, or it would look up a user name that the image's uid lacks.
            - {name: POD_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: RTJ_NAMESPACES, value: {{ .Values.namespaces | default list | toJson | quote }}}
            - {name: RTJ_JOB_INGRESS, value: {{ $ingress | quote }}}
            - {name: RTJ_SIDECAR, value: {{ toJson $sidecar | quote }}}
            - {name: RTJ_POLICY, value: {{ toJson $policy | replace "$" "$$" | quote }}}
            - {name: RTJ_JOB_DEFAULTS, value: {{ .Values.jobDefaults | default dict | toJson | replace "$" "$$" | quote }}}
          ports:
            - {name: https, containerPort: 8443}
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {port: health, path: /readyz}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {port: health, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: health, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/rtj/tls, readOnly: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "rtj.selector" . | nindent 14 }}
      volumes:
        - name: tls
          secret: {secretName: rtj}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
