mod damage;
mod framing;
mod keeping;
mod round_trip;
mod series;
mod synthetic;
