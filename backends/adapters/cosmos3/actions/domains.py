"""The vehicles and robots that the model has action heads for. Numbers and widths are NVIDIA's."""

from dataclasses import dataclass

POSE = ("x", "y", "z", "r11", "r21", "r31", "r12", "r22", "r32")
"""A step's translation, then the first two columns of its rotation matrix."""
ARM = (*POSE, "gripper")


@dataclass(frozen=True)
class Domain:
    label: str
    number: int
    """Its row in the action heads."""
    widths: tuple[int, ...]
    """How many numbers an action has. With several, it depends on the dataset."""
    fps: float | None = None
    count: int = 16
    """Both as in NVIDIA's examples, where there is one."""
    columns: tuple[str, ...] = ()

    def column_names(self, width: int) -> tuple[str, ...]:
        """Numbered where NVIDIA does not say what they hold."""
        return self.columns or tuple(f"a{index}" for index in range(width))


DOMAINS = {
    "camera_pose": Domain("Camera", 2, (9,), 30, 60, POSE),
    "av": Domain("Car", 1, (9,), 10, 60, POSE),
    "bridge_orig_lerobot": Domain("Bridge: a WidowX arm", 7, (10,), 5, columns=ARM),
    "droid_lerobot": Domain("DROID: a Franka arm", 8, (10,), 15, columns=ARM),
    "umi": Domain("UMI: a hand-held gripper", 6, (10,), 20, columns=ARM),
    "fractal": Domain("Fractal: Google's robot", 20, (10,), columns=ARM),
    "robomind-franka": Domain("RoboMIND, one Franka arm", 8, (10,), columns=ARM),
    "robomind-ur": Domain("RoboMIND, one UR arm", 13, (10,), columns=ARM),
    "robomind-franka-dual": Domain("RoboMIND, two Franka arms", 12, (20,)),
    "agibotworld": Domain("AgiBot World", 15, (29,)),
    "galbot": Domain("Galbot", 9, (30,)),
    "hand_pose": Domain("Human hands", 3, (57,)),
    "pusht": Domain("Push-T", 4, (2,)),
    "libero": Domain("LIBERO", 5, (7, 10, 13)),
    "xdof_yam": Domain("YAM, two arms", 16, (20,)),
    "robotwin": Domain("RoboTwin", 17, (14,)),
    "drawanything": Domain("DrawAnything", 21, (3,)),
    "behavior1k_lerobot": Domain("BEHAVIOR-1K", 22, (23,)),
    "maniparena": Domain("ManipArena", 23, (20,)),
}
ALIASES = {
    "agibot_gear_gripper": "agibotworld",
    "agibot_gear_gripper_ext": "agibotworld",
    "embodiment_c_gripper": "agibotworld",
    "embodiment_c_gripper_ext": "agibotworld",
    "embodiment_b": "galbot",
    "molmoact2_yam": "xdof_yam",
    "abc_yam": "xdof_yam",
}
"""Other names, in NVIDIA's code and in diffusers, for the same head and width."""
