"""From sources to outputs: detecting, tracking, placing and writing down, for one camera or several."""
