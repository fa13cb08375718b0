"""The drivers' gRPC services."""

import os
from contextlib import suppress

from flexdriver._util import tools
from flexdriver.csi import messages
from flexdriver.csi.messages import Empty
from flexdriver.csi.server import Method
from tests.csi_controller import messages as controller_messages
from tests.other_driver import ATTACHING
from tests.other_driver.storage import Detach

# The values of the capabilities' enums in the CSI specification.
_CONTROLLER_SERVICE = 1
_CREATE_DELETE_VOLUME = 1
_PUBLISH_UNPUBLISH_VOLUME = 2
_STAGE_UNSTAGE_VOLUME = 1

_NOT_FORMATTED = 2  # blkid's exit code.


def identity_methods(driver):
    def info(request: Empty):
        return messages.PluginInfo(driver, "1")

    def capabilities(request: Empty):
        return messages.capabilities([_CONTROLLER_SERVICE])

    def probe(request: Empty):
        return messages.ProbeResponse(messages.Flag(True))

    return [
        Method("/csi.v1.Identity/GetPluginInfo", info),
        Method("/csi.v1.Identity/GetPluginCapabilities", capabilities),
        Method("/csi.v1.Identity/Probe", probe),
    ]


def controller_methods(driver, storage):
    def capabilities(request: Empty):
        attach_step = [_PUBLISH_UNPUBLISH_VOLUME] if driver == ATTACHING else []
        return messages.capabilities([_CREATE_DELETE_VOLUME, *attach_step])

    def create(request: controller_messages.CreateVolumeRequest):
        size = request.capacity_range.required_bytes
        detach = Detach(messages.as_dict(request.parameters).get("detach", Detach.FENCES))
        storage.create(request.name, size, detach)
        return controller_messages.OneVolume(controller_messages.Volume(size, request.name))

    def delete(request: controller_messages.Name):
        storage.delete(request.value)
        return Empty()

    def publish(request: controller_messages.ControllerPublishRequest):
        device = storage.attach(request.volume_id, request.node_id)
        return controller_messages.ControllerPublishResponse(messages.pairs({"device": device}))

    def unpublish(request: controller_messages.ControllerUnpublishRequest):
        storage.detach(request.volume_id, request.node_id)
        return Empty()

    def attachment(request):
        return f"{request.volume_id} on {request.node_id}"

    return [
        Method("/csi.v1.Controller/ControllerGetCapabilities", capabilities),
        Method("/csi.v1.Controller/CreateVolume", create, subject=lambda request: request.name),
        Method("/csi.v1.Controller/DeleteVolume", delete, subject=lambda request: request.value),
        Method("/csi.v1.Controller/ControllerPublishVolume", publish, subject=attachment),
        Method("/csi.v1.Controller/ControllerUnpublishVolume", unpublish, subject=attachment),
    ]


def registration_methods(driver, endpoint, on_failure):
    """Return what the node-driver-registrar serves to kubelet."""

    def info(request: Empty):
        return messages.RegistrationInfo("CSIPlugin", driver, str(endpoint), ["1.0.0"])

    def notify(request: messages.RegistrationStatus):
        if not request.plugin_registered:
            on_failure()
        return Empty()

    return [
        Method("/pluginregistration.Registration/GetInfo", info, is_instant=True),
        Method("/pluginregistration.Registration/NotifyRegistrationStatus", notify, is_instant=True),
    ]


def node_methods(driver, storage, node):
    def info(request: Empty):
        return messages.NodeInfo(node)

    def capabilities(request: Empty):
        return messages.capabilities([_STAGE_UNSTAGE_VOLUME])

    def stage(request: messages.StageRequest):
        if driver == ATTACHING:
            device = messages.as_dict(request.publish_context)["device"]
        else:
            device = storage.attach(request.volume_id, node)
        if tools.run("blkid", "--probe", device, accept=(0, _NOT_FORMATTED)).returncode:
            tools.run("mkfs.ext4", device)
        _mount(device, request.staging_target_path)
        return Empty()

    def unstage(request: messages.VolumeAtPath):
        _unmount(request.path)
        if driver != ATTACHING:
            storage.fence(request.volume_id, node)
        return Empty()

    def publish(request: messages.PublishRequest):
        os.makedirs(request.target_path, exist_ok=True)
        _mount(request.staging_target_path, request.target_path, "--bind")
        return Empty()

    def unpublish(request: messages.VolumeAtPath):
        _unmount(request.path)
        with suppress(FileNotFoundError):
            os.rmdir(request.path)
        return Empty()

    def volume(request):
        return request.volume_id

    return [
        Method("/csi.v1.Node/NodeGetInfo", info),
        Method("/csi.v1.Node/NodeGetCapabilities", capabilities),
        Method("/csi.v1.Node/NodeStageVolume", stage, subject=volume),
        Method("/csi.v1.Node/NodeUnstageVolume", unstage, subject=volume),
        Method("/csi.v1.Node/NodePublishVolume", publish, subject=volume),
        Method("/csi.v1.Node/NodeUnpublishVolume", unpublish, subject=volume),
    ]


def _mount(source, target, *options):
    if not _is_mounted(target):
        tools.run("mount", *options, source, target)


def _unmount(target):
    if _is_mounted(target):
        tools.run("umount", target)


def _is_mounted(target):
    """Read the mount table, since a file system whose device has been fenced may not even answer a stat."""
    with open("/proc/self/mounts") as table:
        return any(line.split()[1] == target for line in table)
