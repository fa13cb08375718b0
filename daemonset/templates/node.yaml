{{- $config := include "flexdriver.config" . | fromJson }}
{{- $flex := has "flexvolume" $config.cluster.front_ends }}
{{- $node := include "flexdriver.file" (list . "base/node.yaml") | fromYaml }}
{{- include "flexdriver.fillIn" (list . $node.spec.template (ternary .Values.pluginDir .Values.installDir $flex)) }}
{{- if not (or $flex .Values.node.onMasters) }}
{{- $patch := .Files.Get "overlays/csi/node.yaml" | fromYaml }}
{{- $_ := set $node.spec.template.spec "affinity" $patch.spec.template.spec.affinity }}
{{- end }}
{{ toYaml $node }}
