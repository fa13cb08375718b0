"""Runs inside a guest: Debian's Keystone, or Cinder's three services in one process with no broker."""

import sys


def keystone():
    from wsgiref.simple_server import make_server

    from keystone.server import wsgi

    make_server("", 5000, wsgi.initialize_public_application()).serve_forever()


def cinder():
    import eventlet

    eventlet.monkey_patch()

    from cinder import objects

    objects.register_all()

    from cinder import coordination, rpc, service, utils
    from cinder.common import config
    from oslo_log import log
    from oslo_privsep import priv_context

    config.CONF(["--config-file", "/etc/cinder/lab.conf"], project="cinder")
    log.setup(config.CONF, "cinder")

    from cinder.db import migration

    migration.db_sync()
    utils.get_root_helper = lambda: "env"  # The guest runs everything as root.
    priv_context.init(root_helper=["env"])
    rpc.init(config.CONF)
    coordination.COORDINATOR.start()
    service.Service.create(binary="cinder-scheduler").start()
    service.Service.create(host="lab@lvm", service_name="lvm", binary="cinder-volume").start()
    service.WSGIService("osapi_volume").start()
    eventlet.event.Event().wait()


if __name__ == "__main__":
    {"keystone": keystone, "cinder": cinder}[sys.argv.pop()]()
