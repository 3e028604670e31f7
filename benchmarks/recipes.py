"""The image recipes that people train with, each as every library writes it."""

from dataclasses import dataclass

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHAPES = [(512, 512), (448, 576), (576, 448), (384, 640), (640, 384)]  # Stable Diffusion's buckets
JITTER, BLUR_SIDE, SIGMA = (0.4, 0.4, 0.2, 0.1), 9, (0.1, 2.0)  # as in DINOv2


@dataclass(frozen=True)
class View:
    """A random resized crop, and the probability of each step after it."""

    size: int = 224
    scale: tuple[float, float] = (0.08, 1.0)
    n: int = 1
    randaugment: bool = False
    jitter: float = 0
    grey: float = 0
    blur: float = 0
    solarize: float = 0

    def torchvision(self) -> list:
        from torchvision.transforms import v2

        steps = [
            (self.randaugment, v2.RandAugment()),
            (self.jitter, v2.RandomApply([v2.ColorJitter(*JITTER)], self.jitter)),
            (self.grey, v2.RandomGrayscale(self.grey)),
            (self.blur, v2.RandomApply([v2.GaussianBlur(BLUR_SIDE, SIGMA)], self.blur)),
            (self.solarize, v2.RandomSolarize(128, self.solarize)),
        ]
        return [step for chance, step in steps if chance]

    def albumentations(self) -> list:
        """It has no RandAugment, so that is two of the nearest transforms at its magnitude."""
        import albumentations as A

        policy = [
            A.NoOp(),
            *(A.Affine(shear={a: (-5, 5), b: 0}, interpolation=0, p=1) for a, b in ("xy", "yx")),
            *(A.Affine(translate_px={a: (-30, 30)}, interpolation=0, p=1) for a in "xy"),
            A.Rotate(9, interpolation=0, p=1),
            A.RandomBrightnessContrast(0.27, 0, p=1),
            A.RandomBrightnessContrast(0, 0.27, p=1),
            A.ColorJitter(0, 0, 0.27, 0, p=1),
            *(A.Sharpen(p=1), A.Posterize(7, p=1), A.Solarize((0.7, 0.7), p=1)),
            *(A.AutoContrast(p=1), A.Equalize(p=1)),
        ]
        steps = [
            A.SomeOf(policy, 2, replace=True, p=float(self.randaugment)),
            A.ColorJitter(*JITTER, p=self.jitter),
            A.ToGray(p=self.grey),
            A.GaussianBlur((BLUR_SIDE, BLUR_SIDE), SIGMA, p=self.blur),
            A.Solarize(p=self.solarize),
        ]
        return [step for step in steps if step.p]

    def dali(self, image):
        from nvidia.dali import fn, types
        from nvidia.dali.auto_aug import rand_augment

        def sometimes(chance):
            return fn.random.coin_flip(probability=chance, dtype=types.BOOL)

        if self.randaugment:
            image = rand_augment.rand_augment(image, n=2, m=9, interp_type=types.INTERP_NN)
        if self.jitter and sometimes(self.jitter):
            ranges = [(1 - most, 1 + most) for most in JITTER[:3]] + [(-36, 36)]
            b, c, s, h = (fn.random.uniform(range=each) for each in ranges)
            image = fn.color_twist(image, brightness=b, contrast=c, saturation=s, hue=h)
        if self.grey and sometimes(self.grey):
            image = fn.saturation(image, saturation=0)
        if self.blur and sometimes(self.blur):
            sigma = fn.random.uniform(range=SIGMA)
            image = fn.gaussian_blur(image, sigma=sigma, window_size=BLUR_SIDE)
        if self.solarize and sometimes(self.solarize):
            values = [value if value < 128 else 255 - value for value in range(256)]
            image = fn.lookup_table(image, keys=list(range(256)), values=values, dtype=types.UINT8)
        return image


@dataclass(frozen=True)
class Recipe:
    views: tuple[View, ...] = (View(),)
    interpolation: str = "bilinear"
    flip: bool = True
    mask: bool = False
    buckets: bool = False  # then a crop has its step's shape, and is not stretched

    @property
    def ratio(self) -> tuple[float, float]:
        return (1, 1) if self.buckets else (3 / 4, 4 / 3)


_COLOURS = {"jitter": 0.8, "grey": 0.2}
_DINO = (
    View(224, (0.32, 1), **_COLOURS, blur=1),
    View(224, (0.32, 1), **_COLOURS, blur=0.1, solarize=0.2),
    View(96, (0.05, 0.32), n=8, **_COLOURS, blur=0.5),
)
RECIPES = {
    "Crop and flip": Recipe(),
    "RandAugment": Recipe((View(randaugment=True),)),
    "ColorJitter and blur": Recipe((View(jitter=1, blur=1),)),
    "CLIP": Recipe((View(scale=(0.9, 1)),), "bicubic", flip=False),
    "DINO, 2 + 8 views": Recipe(_DINO, "bicubic"),
    "Image and mask": Recipe(mask=True),
    "Buckets at 512": Recipe((View(512, (0.9, 1)),), buckets=True),
}
