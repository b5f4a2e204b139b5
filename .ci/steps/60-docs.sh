# Strict: a broken link, or an exported name that the reference lacks, fails.
make docs
