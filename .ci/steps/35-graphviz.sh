# debug.draw renders through Graphviz; its tests skip where `dot` is missing.
if ! command -v dot >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends graphviz >/dev/null
fi
.venv/bin/python -m hetu_bn
