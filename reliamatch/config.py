"""Every setting that can change a run's result. `recipes` has each budget's changes to these defaults."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from reliamatch.errors import ReliaMatchError, check_name

# Part of every run's identity. Raise it when a default below changes, or the same settings would train differently.
ALGORITHM_VERSION = 1

Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
View = Literal["plain", "weak", "strong"]


class Validated(BaseModel):
    """Frozen values that refuse unknown names. "false", "no" and "0" all read as False."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        fields = type(self).model_fields
        for name in values:
            check_name("setting", name, fields)
        try:
            super().__init__(**values)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            if error["type"] == "literal_error":
                check_name(name, error["input"], get_args(fields[name].annotation))
            raise ReliaMatchError(f"{name}={error['input']!r}: {error['msg']}.") from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with these changes."""
        return type(self)(**self.model_dump() | changes)


class FilterSettings(Validated):
    """Which pool images get a pseudo-label. None of these acts before the first round has been trained."""

    feature_filter: bool = True  # the module of section 3.2. Off: no anchors, so no filters 1 and 2
    pseudo_label_filter: bool = True  # the module of section 3.3. Off: no filters 2 and 3
    similarity_filter: bool = True  # filter 1
    agreement_filter: bool = True  # filter 2
    confidence_filter: bool = True  # filter 3
    alpha: Share = 1.0  # Eq. 4's coefficient
    anchor_quantile: Share = 0.0  # 0 is Eq. 4's minimum
    anchor_per_class: bool = False  # one similarity threshold for each class
    tau0: Share = 0.95  # Eq. 7's first threshold
    # Four readings of Eq. 7, then two rules that keep the most confident share of each class or of the pool.
    threshold: Literal["capped", "printed", "described", "sigmoid", "class-share", "pool-share"] = "capped"
    first_share: Share = 0.2
    last_share: Share = 1.0
    prior_tolerance: Amount = 0.0  # see extras.pool_resembles_labels. 0 never assumes a class prior
    count_matched: bool = False  # a control: admit as many images as the filters would, by confidence alone
    pool_view: Literal["weak", "plain", "mirror"] = "weak"  # what the model sees when it scores the pool
    custom_filters: tuple[str, ...] = ()  # names and fingerprints of a researcher's own filters


class Settings(FilterSettings):
    """One run. `reliamatch.recipe` fills these in for a method, a budget and a data set."""

    method: str = "reliamatch"
    budget: str = "paper"
    dataset: str = "cifar10"
    labels: PositiveInt = 4000
    pool_imbalance: Annotated[float, Field(ge=1)] = 1.0  # thins a benchmark's pool: its first class over its last
    pool_unknown: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of a benchmark's pool that is of other classes
    image_size: Annotated[int, Field(ge=0, le=1024)] = 0  # the side that images are resized to. 0 is the data set's
    data_digest: str = ""  # the fingerprint of a researcher's own data set
    features: str = ""  # a pretrained timm network. The run then sees its frozen features in the place of the images
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    backbone: str = "wrn28_2"
    pretrained: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    images: PositiveInt = 110_000_000  # the budget: views that pass through the network in all training steps
    rounds: PositiveInt = 6
    first_round: PositiveFloat = 0.14  # its length, where a middle round has length 1
    last_round: PositiveFloat = 1.0
    restart: bool = True  # a fresh model and learning-rate schedule each round
    permanent: bool = True  # Eqs. 11 and 12. Off: pseudo-labels are drawn anew from the whole pool
    soft_labels: Amount = 0.0  # the temperature of soft pseudo-labels. 0 gives hard ones
    class_weights: bool = True  # once there are pseudo-labels, every class weighs the same in the loss
    labeled_share: Annotated[float, Field(ge=0, lt=1)] = 0.0  # of a batch, truly labeled. 0 draws all images alike

    batch_size: Annotated[int, Field(ge=2)] = 512
    unlabeled_batch: NonNegativeInt = 0  # pool images in each step, for methods with a loss on them
    optimizer: Literal["sgd", "muon", "adamw"] = "sgd"
    learning_rate: PositiveFloat = 0.1
    muon_rate: PositiveFloat = 2.0  # Muon's relative step is this over the square root of the schedule's steps
    head_rate: PositiveFloat = 1.0  # the classifier's learning rate, as a multiple of `learning_rate`
    relative_rate: Amount = 0.0  # above 0, the other layers' rate is this times the size of their typical weight
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: Amount = 5e-4
    schedule: Literal["cosine", "linear"] = "cosine"
    warmup: Share = 0.0  # of the schedule
    ema: Share = 0.0  # the share of the schedule that the weights' moving average spans. 0 keeps none
    mixup: Amount = 0.0  # Beta's parameter. 0 is off

    view: View = "strong"  # what labeled and pseudo-labeled images are trained on
    test_view: Literal["plain", "mirror"] = "plain"  # with `flip`, "mirror" averages each prediction over both sides
    flip: bool = True
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125  # of the image's side
    operations: NonNegativeInt = 2  # random operations in a strong view
    operation_chance: Annotated[float, Field(ge=0.1, le=1)] = 1.0  # that each of them is applied
    translation: Share = 1.0  # the longest one, where 1 is RandAugment's 45% of the side
    magnitude: Share = 1.0  # each operation's strength is drawn uniformly up to this
    colour: bool = True  # off: geometric operations only
    cutout: Share = 0.5  # of the image's side

    curve_points: PositiveInt = 60  # about how often the loss and the validation error are recorded
    options: dict[str, float] = Field(default_factory=dict)  # a baseline's own numbers
    custom_method: str = ""  # the fingerprint of a researcher's own method
    edited_code: str = ""  # the fingerprint of the package's training code, where that is not the released one

    def without_filters(self) -> Self:
        """What the first round depends on. Ablations that agree here share that round."""
        return self.replace(**FilterSettings().model_dump())

    def run_id(self, fingerprint: str, algorithm: int = ALGORITHM_VERSION) -> str:
        """The identity of these settings on the data with this fingerprint.

        Defaults are left out, so that a setting added in a later release does not orphan stored runs.
        """
        identity = json.dumps([algorithm, fingerprint, self.model_dump(exclude_defaults=True)], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:12]


def derive_seed(*parts: object) -> int:
    """A seed of its own for each purpose, such as derive_seed(settings.seed, "validation")."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
