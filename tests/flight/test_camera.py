from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge import Camera, InputError
from aeroedge.flight.camera import read_camera

DOWN = Camera(mount="fixed", mount_pitch_deg=-90, horizontal_fov_deg=90)
KALIBR = """cam{}:
  camera_model: pinhole
  distortion_coeffs: [-0.02, 0.05, -0.04, 0.01]
  distortion_model: equidistant
  intrinsics: [{}, 275, 315, 233]
  resolution: [640, 480]
"""


def test_a_camera_file_as_people_save_it():
    Path("c.toml").write_bytes(
        b'\xef\xbb\xbfMount = "Fixed"\r\n\r\nmount-pitch-deg = "-90"\r\nHorizontal_FOV_deg = 90 # wide'
    )
    assert read_camera("c.toml") == DOWN
    for text, cause in {
        "horizontal_fov_deg = 90": "missing required field `mount`",
        'mount = "fixed"\nhorizontal_fov_deg = 90': "needs mount_pitch_deg",
        'mount = "gimbal"\ntilt_error_deg = -1': "below zero",
        'mount = "gimbal"\ncalibration = "gone.yaml"': "Cannot read the calibration",
        'mount = "gimbal"\nhorizontal_fov_deg = 90\ndistortion = [0.1, 0, 0, 0]': "Give one of three",
        'mount = "gimbal"\nhorizontal_fov_deg = nan': "finite",
        'mount = "gimbal"\nhorizontal_fov_deg = 90\nvideo_delay_s = 200': "not from 0 to 5 seconds",
        'mount = "gimbal"\nfov = 90': "unknown field `fov`",
        'mount = "gimbal"\nhorizontal_fov_deg = 72,5': "line 2",
    }.items():
        Path("c.toml").write_text(text)
        with pytest.raises(InputError, match=cause):
            read_camera("c.toml")


def assert_rays_lead_back(camera, most_deg):
    """Directions are projected by each model's own formula, and must come back."""
    rng = np.random.default_rng(0)
    off_axis, around = np.radians(rng.uniform(1, most_deg, 50)), rng.uniform(0, 2 * np.pi, 50)
    outwards = np.column_stack([np.cos(around), np.sin(around)])
    slopes = np.tan(off_axis)[:, None] * outwards
    if camera.fisheye:
        seen = (off_axis * np.polyval([*camera.distortion[::-1], 1], off_axis**2))[:, None] * outwards
    else:
        points = np.column_stack([slopes, np.ones(50)])
        seen = cv2.projectPoints(points, np.zeros(3), np.zeros(3), np.eye(3), np.array(camera.distortion))[0][:, 0]
    rays = camera.rays(seen * camera.focal_xy_px + camera.center_xy_px + 0.5, camera.size_wh[::-1])
    np.testing.assert_allclose(np.arctan(rays[:, 1:]), np.arctan(slopes), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "focal_px", "coefficients", "most_deg"),
    [
        ("left_intrinsics.yml", 535.9, 5, 30),
        ("clover_fisheye_cam.yaml", 332.5, 14, 45),
        ("uzhfpv_cam0.yaml", 275.3, 4, 70),
    ],
)
def test_real_calibrations_are_read_as_they_are(shared, name, focal_px, coefficients, most_deg):
    camera = read_camera(shared / "flight/calibrations" / name)
    assert (round(camera.focal_xy_px[0], 1), len(camera.distortion), camera.size_wh) == (
        focal_px,
        coefficients,
        (640, 480),
    )
    assert camera.fisheye == name.startswith("uzh")
    assert_rays_lead_back(camera, most_deg)


def test_a_camera_file_names_a_calibration_and_one_of_its_cameras():
    Path("Rig").mkdir()
    Path("Rig/Chain.yaml").write_text("%YAML:1.0\n" + KALIBR.format(0, 275) + KALIBR.format(1, 280), newline="\r\n")
    Path("c.toml").write_text('mount = "gimbal"\ncalibration = "Rig/Chain.yaml"')
    with pytest.raises(InputError, match="holds cam0, cam1"):
        read_camera("c.toml")
    Path("c.toml").write_text('mount = "gimbal"\ncalibration = "Rig/Chain.yaml#cam1"')
    camera = read_camera("c.toml")
    assert camera.focal_xy_px == (280, 275)
    assert_rays_lead_back(camera, 70)


@pytest.mark.parametrize("name", ["a.xml", "a.json", "a.yml"])
def test_each_form_that_opencv_saves(name):
    storage = cv2.FileStorage(name, cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", np.array([[500.0, 0, 320], [0, 501, 240], [0, 0, 1]]))
    storage.write("distortion_coefficients", np.array([[0.1, 0, 0, 0]]))
    for key, value in {"image_width": 640, "image_height": 480, "fisheye_model": 1}.items():
        storage.write(key, value)
    storage.release()
    assert (read_camera(name).focal_xy_px, read_camera(name).fisheye) == ((500, 501), True)
