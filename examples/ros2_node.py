"""A ROS 2 node that publishes vision_msgs/Detection2DArray on `detections`. UNTRIED: it has never been run.

It is written for vision_msgs 4, as in Humble and Jazzy.

python3 ros2_node.py --ros-args -p engine:=engines/starter -p source:=csi://0
"""

import time

import rclpy
from rclpy.duration import Duration
from rclpy.qos import qos_profile_sensor_data
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

from aeroedge import Pipeline


def to_messages(found, class_names, header):
    columns = found.xyxy, found.confidence, found.class_id, found.tracker_id
    for (x1, y1, x2, y2), confidence, class_id, tracker_id in zip(*(one.tolist() for one in columns), strict=True):
        result = ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = class_names[class_id], confidence
        detection = Detection2D(header=header, id=str(tracker_id), results=[result])
        detection.bbox.center.position.x, detection.bbox.center.position.y = (x1 + x2) / 2, (y1 + y2) / 2
        detection.bbox.size_x, detection.bbox.size_y = x2 - x1, y2 - y1
        yield detection


def main():
    rclpy.init()
    node = rclpy.create_node("aeroedge")
    defaults = {"engine": "engines/starter", "source": "csi://0", "frame_id": "camera"}
    engine, source, frame_id = (node.declare_parameter(*pair).value for pair in defaults.items())
    publisher = node.create_publisher(Detection2DArray, "detections", qos_profile_sensor_data)
    pipeline = Pipeline()
    pipeline.add(engine, source)
    node.context.on_shutdown(pipeline.stop.set)

    @pipeline.on_frame
    def publish(result):
        message, age_s = Detection2DArray(), time.monotonic() - (result.frame.clock_s or time.monotonic())
        message.header.stamp = (node.get_clock().now() - Duration(seconds=age_s)).to_msg()
        message.header.frame_id = frame_id
        message.detections = list(to_messages(result.found, result.class_names, message.header))
        publisher.publish(message)
        rclpy.spin_once(node, timeout_sec=0)

    pipeline.run()


if __name__ == "__main__":
    main()
