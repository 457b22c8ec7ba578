"""SheetSage2, which writes down a recording's melodies, chords and sections so that YuE2 can cover it."""
