#!/bin/sh
# Prints prometheus-rule.yml: the rules of ../prometheus/rules.yml for the Prometheus operator.
set -eu
cat <<END
# Written by make-prometheus-rule.sh. Edit ../prometheus/rules.yml instead.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: memwatch
spec:
END
sed 's/^./  &/' "$(dirname "$0")/../prometheus/rules.yml"
