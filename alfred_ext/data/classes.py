"""The object classes of AI2-THOR 2.1.0, in the order of their indices in a class image."""

from sys import intern

_CLASS_NAMES = """
AlarmClock Apple AppleSliced ArmChair BaseballBat BasketBall Bathtub BathtubBasin Bed Blinds Book Boots Bowl
Box Bread BreadSliced ButterKnife CD Cabinet Candle Cart CellPhone Chair Cloth CoffeeMachine CoffeeTable
CounterTop CreditCard Cup Curtains Desk DeskLamp DiningTable DishSponge Drawer Dresser Egg EggCracked Faucet
FloorLamp Footstool Fork Fridge GarbageCan Glassbottle HandTowel HandTowelHolder HousePlant Kettle KeyChain
Knife Ladle Lamp Laptop LaundryHamper LaundryHamperLid Lettuce LettuceSliced LightSwitch Microwave Mirror
Mug Newspaper Ottoman Painting Pan PaperTowel PaperTowelRoll Pen Pencil PepperShaker Pillow Plate Plunger
Poster Pot Potato PotatoSliced RemoteControl Safe SaltShaker ScrubBrush Shelf ShowerCurtain ShowerDoor
ShowerGlass ShowerHead SideTable Sink SinkBasin SoapBar SoapBottle Sofa Spatula Spoon SprayBottle Statue
StoveBurner StoveKnob TVStand TeddyBear Television TennisRacket TissueBox Toaster Toilet ToiletPaper
ToiletPaperHanger ToiletPaperRoll Tomato TomatoSliced Towel TowelHolder Vase Watch WateringCan Window
WineBottle
"""
CLASSES = ("", *_CLASS_NAMES.split())
"""Index 0 is for walls, floors and unclassified objects. Checkpoints store indices, so only append."""
_FURNITURE_NAMES = """
ArmChair Bathtub BathtubBasin Bed Cabinet Cart CoffeeMachine CoffeeTable CounterTop Desk DeskLamp DiningTable
Drawer Dresser Faucet FloorLamp Fridge GarbageCan HandTowelHolder Microwave Ottoman Safe Shelf SideTable Sink
SinkBasin Sofa StoveBurner TVStand Toilet ToiletPaperHanger TowelHolder
"""
FURNITURE = frozenset(_FURNITURE_NAMES.split())
"""The classes that ALFRED's tasks interact with but never pick up."""
CLASS_IDS = {name: index for index, name in enumerate(CLASSES)}


def parse_object_type(object_id: str) -> str:
    """Return the type in an id `Type|x|y|z`. Basins and slices override it in a fifth field."""
    fields = object_id.split("|")
    return intern(fields[4].partition("_")[0] if len(fields) > 4 else fields[0])


def get_class_id(object_id: str) -> int:
    """Return the index in `CLASSES`, or 0 for static geometry, whose id is a mesh name with no position."""
    return CLASS_IDS.get(parse_object_type(object_id), 0) if "|" in object_id else 0
