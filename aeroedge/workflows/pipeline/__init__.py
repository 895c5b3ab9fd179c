"""From sources to outputs: detecting, tracking, geolocating and writing results, for one source or several."""
