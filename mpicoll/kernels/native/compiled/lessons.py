"""What repeating a message of one layout takes."""

from ..records import Lesson
from .language import view_as

as_lesson = view_as(Lesson)
