"""The first Python that runs in the bundle."""

import os
import sys
import zipimport

TYPE_CHECKING = False  # Importing typing for it would slow every call-out.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

BUNDLE = os.path.dirname(sys.argv[0])


class ZippedPackages:
    """Finds package NAME in the archive zipped/NAME.

    On sys.path, every archive would be read by the first import that fails, and the standard
    library tries several.
    """

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        archive = os.path.join(BUNDLE, "zipped", name)
        return zipimport.zipimporter(archive).find_spec(name) if os.path.isfile(archive) else None


def run() -> None:
    """Run flexdriver's command line."""
    sys.meta_path.append(ZippedPackages())
    # Where the bundled OpenSSL looks. Hosts outside the Debian family have no such folder.
    if not os.path.isdir("/usr/lib/ssl/certs"):
        os.environ.setdefault("SSL_CERT_FILE", os.path.join(BUNDLE, "site/certifi/cacert.pem"))
    sys.argv[0] = "flexdriver"

    from flexdriver.__main__ import main

    main()


if __name__ == "__main__":
    run()
