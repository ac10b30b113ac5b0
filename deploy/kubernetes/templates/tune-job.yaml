{{- if (.Values.tune).enabled }}
{{- $workload := .Values.tune.workload | default (include "draftgate.folder" (list . "record")) }}
{{- if not $workload }}
{{- fail "tune has no workload. Set tune.workload, or have the deployment record its traffic." }}
{{- end }}
{{- $pod := include "draftgate.pod" . }}
{{- $container := include "draftgate.container" . }}
{{- /* A job cannot be changed, so other settings make another job. */}}
{{- $run := list $pod $container .Values.deployment .Values.tune .Values.podLabels .Values.podAnnotations | toJson | sha256sum | trunc 8 }}
{{- /* With the gateways' own labels, its pod would be sent their traffic. */}}
{{- $labels := dict "app.kubernetes.io/name" "draftgate-tune" "app.kubernetes.io/instance" .Release.Name }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "draftgate.name" . | trunc 49 | trimSuffix "-" }}-tune-{{ $run }}
  labels: {{ toJson $labels }}
spec:
  # A recording that has grown gives another sample, so a second try could not resume the first.
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- list .Values.podLabels $labels | include "draftgate.merged" | trim | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- list . dict | include "draftgate.merged" | trim | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- $pod | nindent 6 }}
      containers:
        - name: tune
          {{- $container | nindent 10 }}
          command: [draftgate, tune]
          args:
            - --config=/etc/draftgate/config/deployment.yaml
            - {{ print "--workload=" $workload | quote }}
            - --out=/data/tuned/{{ $run }}
            {{- range .Values.tune.args }}
            - {{ toString . | quote }}
            {{- end }}
{{- end }}
