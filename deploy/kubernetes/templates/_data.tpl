{{- /* Given the root and `record` or `learn`, the absolute folder that the setting names, if any. */ -}}
{{- define "draftgate.folder" -}}
{{- $folder := get (include "draftgate.settings" (first .) | fromJson) (last .) | default "off" | toString | trim -}}
{{- if not (has (lower $folder) (list "off" "false" "no" "none")) -}}
{{- $folder = regexReplaceAll "^~" $folder "/cache" -}}
{{- isAbs $folder | ternary $folder (print "/etc/draftgate/" $folder) | clean -}}
{{- end -}}
{{- end -}}

{{- /* The same folder, unless a claim of the user's for the cache or the models holds it. */ -}}
{{- define "draftgate.dataFolder" -}}
{{- $folder := include "draftgate.folder" . -}}
{{- $inCache := and (first .).Values.cacheClaim (regexMatch "^/cache(/|$)" $folder) -}}
{{- $inModels := and (first .).Values.modelsClaim (regexMatch "^/models(/|$)" $folder) -}}
{{- if not (or $inCache $inModels) }}{{ $folder }}{{ end -}}
{{- end -}}

{{- /* The folder that `learn.enabled` chooses, unless the settings name one. */ -}}
{{- define "draftgate.ownLearnFolder" -}}
{{- if and (.Values.learn).enabled (not (include "draftgate.folder" (list . "learn"))) }}/data/learnt{{ end -}}
{{- end -}}

{{- /* The name of the claim at /data, if there is one. */ -}}
{{- define "draftgate.dataClaim" -}}
{{- $namesData := include "draftgate.settings" . | contains "\"/data/" -}}
{{- $records := include "draftgate.dataFolder" (list . "record") -}}
{{- $learns := or (include "draftgate.dataFolder" (list . "learn")) (include "draftgate.ownLearnFolder" .) -}}
{{- if .Values.dataClaim -}}
{{- .Values.dataClaim -}}
{{- else if or $namesData $records $learns (.Values.tune).enabled -}}
{{- include "draftgate.name" . }}-data
{{- end -}}
{{- end -}}
