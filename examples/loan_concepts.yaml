# Concept hierarchies for learner=rough_tree, for the generated `loans` table (see docs/learners.md).
# Each column lists its concepts. A concept holds narrower concepts, or its categories, or a range.

region:
  north:
    north-west: [R00, R01, R02, R03, R04, R05, R06, R07, R08, R09]
    north-east: [R10, R11, R12, R13, R14, R15, R16, R17, R18, R19]
  south:
    south-west: [R20, R21, R22, R23, R24, R25, R26, R27, R28, R29]
    south-east: [R30, R31, R32, R33, R34, R35, R36, R37, R38, R39]

housing:
  owned: [own, "own, mortgaged"]
  rented: [rent]

purpose:
  private: [car, home, study]
  commercial: [business]

# A concept holds fully on its range, and fades into the next one across the gap between them.
age:
  young: [18, 25]
  middle-aged: [30, 55]
  senior: [65, 80]
