# One test reads the real Fashion-MNIST, and skips where Debian's package is missing.
if [ ! -d /usr/share/datasets/fashion-mnist ]; then
    apt-get update --quiet
    apt-get install --quiet --yes --no-install-recommends dataset-fashion-mnist
fi
