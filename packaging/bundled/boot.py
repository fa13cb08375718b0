"""The first Python that runs in the bundle."""

import gc
import os
import sys
import zipimport

TYPE_CHECKING = False  # Importing typing for it would slow every call-out.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

BUNDLE = os.path.dirname(sys.argv[0])
# Each is a short process that a starting or stopping pod waits for.
NODE_CALLS = ("waitforattach", "mountdevice", "mount", "unmount", "unmountdevice")
# Other modules import these as they load, and a call-out that succeeds seldom uses them.
SELDOM_USED = ("ipaddress", "locale", "platform", "random", "textwrap", "traceback")


class ZippedPackages:
    """Finds package NAME in the archive zipped/NAME.

    On sys.path, every archive would be read by the first import that fails, and the standard
    library tries several.
    """

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        archive = os.path.join(BUNDLE, "zipped", name)
        return zipimport.zipimporter(archive).find_spec(name) if os.path.isfile(archive) else None


class Deferred(type(sys)):  # type: ignore[misc]
    """Stands in for a module until it is used. importlib's LazyLoader takes `import` itself for a use."""

    def __getattr__(self, attribute: str) -> object:
        name = str(self.__name__)
        if sys.modules.get(name) is self:
            sys.modules.pop(name, None)
        return getattr(__import__(name), attribute)


def run_node_call(arguments: list[str]) -> None:
    """Answer a call-out without the work that only pays off in a long process."""
    gc.disable()
    sys.modules.update({name: Deferred(name) for name in SELDOM_USED})
    sys.modules["platform"].system = lambda: "Linux"  # type: ignore[attr-defined]  # uuid asks as it loads.
    # On this Python msgspec finds all it needs in typing, and typing_extensions is a fifth of start-up.
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    import msgspec  # noqa: F401

    del sys.modules["typing_extensions"]
    from flexdriver.flex import callouts

    # The reply and the log are written by then; freeing every object is left to the kernel.
    os._exit(callouts.main(arguments))


def run() -> None:
    """Run flexdriver's command line."""
    sys.meta_path.append(ZippedPackages())
    # Where the bundled OpenSSL looks. Hosts outside the Debian family have no such folder.
    if not os.path.isdir("/usr/lib/ssl/certs"):
        os.environ.setdefault("SSL_CERT_FILE", os.path.join(BUNDLE, "site/certifi/cacert.pem"))
    sys.argv[0] = "flexdriver"
    if sys.argv[1:] and sys.argv[1] in NODE_CALLS and "--help" not in sys.argv:
        run_node_call(sys.argv[1:])

    from flexdriver.__main__ import main

    main()


if __name__ == "__main__":
    run()
