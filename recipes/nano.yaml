# The bundled model. docs/models.md gives the command, and where the data sets come from.
detector: {residual_blocks: [1, 2, 2]}
gsd_range: [0.15, 3.0]
licence: "CC BY-NC-SA 4.0: for research and non-commercial use only, like its training data"
credit: >-
  iSAID-Sliced-512; HRSC2016 (Liu et al., 2017); Airbus DS Intelligence's aircraft and oil storage
  samples (CC BY-NC-SA 4.0); PlanetScope imagery by Planet Labs, labelled in
  github.com/amanbasu/ship-detection; NWPU-RESISC45 (Cheng, Han and Lu, 2017)

data:
  isaid:
    weight: 34
    classes: all
    round_classes: [storage-tank, roundabout]
    reference_lengths_m: {small-vehicle: 4.5}
  isaid-more:
    weight: 20
    classes: all
    round_classes: [storage-tank, roundabout]
    reference_lengths_m: {small-vehicle: 4.5}
    val_share: 0
  hrsc-ships: {weight: 17, min_length_px: 60, scales: [0.15, 1.3]}
  spot-tanks: {weight: 11, round_classes: [storage-tank], scales: [0.65, 2.0]}
  pleiades-aircraft: {weight: 4, boxes: upright, scales: [0.2, 1.4]}
  planet-ships: {weight: 4, boxes: upright, min_length_px: 25, scales: [0.6, 1.8]}
  wilderness: {weight: 6, scales: [0.7, 2.0]}
  towns: {weight: 4, classes: [plane, helicopter, ship, harbor], scales: [0.7, 2.0]}

stages:
  - {steps: 4000, learning_rate: 0.002, seed: 4}
  - steps: 8000
    learning_rate: 0.0013
    seed: 5
    data:
      isaid: {weight: 47, scales: [0.36, 2.1]}
      isaid-more: {weight: 13, scales: [0.36, 2.1]}
      hrsc-ships: {weight: 17, scales: [0.14, 1.15], mine_false_alarms: true}
      spot-tanks: {weight: 10, scales: [0.7, 1.7], mine_false_alarms: true}
      pleiades-aircraft: {weight: 3, scales: [0.3, 1.3], mine_false_alarms: true}
      planet-ships: {weight: 2.5, mine_false_alarms: true}
      wilderness: {weight: 5, mine_false_alarms: true}
      towns: {weight: 2.5, mine_false_alarms: true}
  - steps: 500
    learning_rate: 0.0002
    seed: 6
    data:
      isaid: {weight: 42, scales: [0.36, 2.1]}
      isaid-more: {weight: 8, scales: [0.36, 2.1]}
      hrsc-ships: {weight: 20, scales: [0.14, 1.15]}
      spot-tanks: {weight: 11, scales: [0.7, 1.7]}
      pleiades-aircraft: {weight: 3, scales: [0.3, 1.3]}
      planet-ships: {weight: 9}
      wilderness: {weight: 5}
      towns: {weight: 2}
